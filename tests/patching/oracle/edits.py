"""Seeded edits of a file, mostly on lines that the workload runs."""

import ast

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


def edited(data, covered, random):
    """Return what was done and the new bytes, or `None` if the file has no place for that."""
    tree, lines = ast.parse(data), data.splitlines(keepends=True)
    functions = [node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)]
    running = [f for f in functions if covered & {statement.lineno for statement in f.body}]
    statements = [s for f in running for s in ast.walk(f) if isinstance(s, ast.stmt)]
    simple = [s for s in statements if not hasattr(s, "body") and s.lineno in covered]
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    places = {
        "body": literals(simple),
        "default": literals(f.args for f in running),
        "constant": literals(s for s in tree.body if isinstance(s, ast.Assign)),
        "field": literals(s for c in classes for s in c.body if isinstance(s, ast.Assign)),
        "condition": [s.test for s in statements if isinstance(s, ast.If) and s.lineno in covered],
        "helper": [s.value for s in simple if isinstance(s, ast.Return) and s.value],
        "comment": tree.body[:1] + [s for s in simple if s.col_offset == indent(lines, s)],
    }
    (kind,) = random.choices(list(places), weights=[5, 2, 2, 1, 2, 2, 1])
    if not (nodes := [n for n in places[kind] if n.lineno == n.end_lineno or kind == "comment"]):
        return None
    node = random.choice(nodes)
    line = lines[node.lineno - 1]
    old, name = line[node.col_offset : node.end_col_offset], b"_added_%d" % random.getrandbits(30)
    if kind == "comment":
        lines.insert(node.lineno - 1, b"# A comment.\n" * 3)
    else:
        new = {"condition": b"not (%s)" % old, "helper": b"%s((%s))" % (name, old)}.get(kind)
        new = new or repr(changed(node.value)).encode()
        lines[node.lineno - 1] = line[: node.col_offset] + new + line[node.end_col_offset :]
    if kind == "helper":
        lines.append(b"\ndef %s(v):\n    return v + '!' if type(v) is str else v\n" % name)
    return f"{kind} at line {node.lineno}", b"".join(lines)


def indent(lines, node):
    line = lines[node.lineno - 1]
    return len(line) - len(line.lstrip())


def literals(nodes):
    """Find the strings and integers, except in f-strings, whose positions 3.11 gets wrong."""
    found, pending = [], list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str | int):
            found.append(node)
        elif not isinstance(node, ast.JoinedStr | ast.arg):
            pending += ast.iter_child_nodes(node)
    return found


def changed(value):
    if isinstance(value, bool):
        return not value
    return value + ("x" if isinstance(value, str) else 1)

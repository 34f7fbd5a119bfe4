"""The command line: one module for each family of commands. All printing is here."""

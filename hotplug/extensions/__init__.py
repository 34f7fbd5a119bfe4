"""Ways in which plugins answer outside hook points. Each is an `Extension`."""

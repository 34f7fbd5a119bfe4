"""The strategies of a hook point, and the stored winners among them."""

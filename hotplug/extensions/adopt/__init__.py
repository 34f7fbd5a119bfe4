"""`--adopt`: hot plugins in the pluggy managers of a program that has its own hooks."""

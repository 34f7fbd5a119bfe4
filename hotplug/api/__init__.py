"""`Host` and `start`: what programs use, put together from all the layers below."""

"""Real threads, their locks, the scheduler of tasks, and the program's event loop."""

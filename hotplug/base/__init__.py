"""What every layer shares: errors, reports, threads and the program's event loop."""

"""What a host does when its process exits or gets SIGTERM."""

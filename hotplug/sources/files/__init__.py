"""Lists folders, and reads each file once it is whole."""

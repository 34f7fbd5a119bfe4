"""The only writer: scan, prepare, commit, retire."""

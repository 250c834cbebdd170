"""What the public calls return, and its tables and plots."""

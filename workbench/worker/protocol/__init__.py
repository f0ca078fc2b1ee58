"""What passes between the user's process and a worker."""

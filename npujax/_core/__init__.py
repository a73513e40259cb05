"""What every family of operators uses."""

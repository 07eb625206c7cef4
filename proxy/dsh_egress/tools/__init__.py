"""What the commands that explain and examine are made of."""

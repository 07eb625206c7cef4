"""The user's secrets: finding them, placeholders for them, and the tripwire."""

"""The classes that an agent extends, and how they hold settings and state."""

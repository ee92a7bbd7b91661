"""Where events are stored, and how an event becomes a record and back."""

"""meshtune."""

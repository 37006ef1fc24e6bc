"""What an event on an issue leads to. GitHub is asked first; then one transaction writes it all."""

"""The public calls. Each joins an investigation to its reports."""

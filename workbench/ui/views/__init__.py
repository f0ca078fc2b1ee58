"""One module for each page of the panel: what it shows, and the calls that its buttons make."""

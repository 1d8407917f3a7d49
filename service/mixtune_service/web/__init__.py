"""Internal: the web page. The server sends only empty frames; all that is shown comes from the public API."""

"""The stores whose values live on parameter servers."""

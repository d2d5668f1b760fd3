"""`explain`, the debug log and `allow_execution`. They listen to events; nothing calls them."""

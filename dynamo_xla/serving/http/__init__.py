"""The routes, their messages, and the limits that guard them."""

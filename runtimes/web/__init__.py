"""The browser benchmark and demo pages, their npm packages, and the server for them."""

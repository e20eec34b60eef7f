"""The console: pages for people, behind the same tokens as the API."""

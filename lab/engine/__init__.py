"""The engine: one driver with its budget, tape and causes. It knows no front end."""

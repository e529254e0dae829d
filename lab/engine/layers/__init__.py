"""A candidate's taps, matched with the reference's tape and cut into regions."""

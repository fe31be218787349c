"""Web shops that place orders through the saga in `workers`."""

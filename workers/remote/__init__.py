"""The shop with services that share only a broker. `order` is the saga; `service` runs the rest."""

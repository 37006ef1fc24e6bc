"""Issue text to Report. Pure: nothing here runs code or touches the network."""

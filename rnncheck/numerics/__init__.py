"""GPU arithmetic, modelled on any device."""

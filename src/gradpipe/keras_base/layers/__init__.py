"""Settings, configs and saving of the layers. Each back end adds their calls."""

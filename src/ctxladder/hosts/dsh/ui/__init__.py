"""The data for the settings page, the Ladder tab, the meter and the slash commands."""

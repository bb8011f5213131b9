"""Install, uninstall and diagnose the plugin in dsh profiles."""

"""One module per tab. The app discovers every `Tab` subclass that is defined in this package."""

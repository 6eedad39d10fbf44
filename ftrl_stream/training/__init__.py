"""The one pipeline behind train, replay and demo."""

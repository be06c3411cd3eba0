"""The torch back end, for any device."""

"""The attention explorer: a widget, its front end, and the forms in which it is saved."""

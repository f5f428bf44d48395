"""The verbs for templates, the admission of builds, and the removal of what nothing refers to."""

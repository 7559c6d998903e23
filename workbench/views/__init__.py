"""Pictures, widgets and pages: functions of results."""

"""What both GPU backends share: a tied layer is their features and torch's own product."""

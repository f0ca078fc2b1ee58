"""The notebook panel.

All state is in Python, on a `PanelState`. Each view turns it into HTML by an autoescaped template, and one small widget
shows that HTML and sends back what the user did. So everything but the last step can be tested without a browser.
"""

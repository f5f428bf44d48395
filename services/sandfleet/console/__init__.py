"""The console: a web app, and the routes by which it uses the client's API for whoever has signed in."""

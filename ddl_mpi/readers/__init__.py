"""Users' tables, arrays and pictures, as samples."""

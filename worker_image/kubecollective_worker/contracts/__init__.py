"""Messages, errors and limits that cross between processes. Imports only the standard library."""

// says: `system`
BEGIN { system("true"); }

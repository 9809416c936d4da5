// says: string
BEGIN { x = 1; x = "one"; }

GREETING = "Bonjour, {name}"

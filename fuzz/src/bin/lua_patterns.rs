#![no_main]

seawall_fuzz::fuzz!(LUA_PATTERNS);

#![no_main]

seawall_fuzz::fuzz!(JSON);

-- Turns a fresh Lua state into the sandbox. `host` holds what sandbox.rs provides.
--
-- Lua 5.1 has no read-only tables. Scripts are given empty views instead, which read through to
-- tables that they cannot reach, so one script cannot change what the next one sees.
local host = ...
local _G, ipairs, pairs, next, type = _G, ipairs, pairs, next, type
local pcall, xpcall, loadstring, setmetatable, rawget = pcall, xpcall, loadstring, setmetatable, rawget
local byte, concat, collectgarbage = string.byte, table.concat, collectgarbage
local viewed, is_stopped = host.viewed, host.is_stopped

local function view(contents, shown_metatable, face)
    face = face or {}
    viewed[face] = contents
    local metatable = { __index = contents, __newindex = host.refuse_write }
    metatable.__metatable = shown_metatable or false
    return setmetatable(face, metatable), metatable
end

local function strict(contents)
    return setmetatable(contents, { __index = host.refuse_read })
end

local gmatch = string.gmatch
function string.gmatch(subject, pattern)
    local offset = 0
    local function advance(next_offset, ...)
        offset = next_offset or offset
        return ...
    end
    return function() return advance(gmatch(subject, pattern, offset)) end
end
string.gfind = string.gmatch
string.gsub = host.gsub_with(function(replacements, key) return replacements[key] end)

local globals = {}
for _, name in ipairs {
    "_G", "_VERSION", "assert", "error", "gcinfo", "getmetatable", "ipairs", "next", "pairs",
    "rawequal", "rawget", "rawset", "select", "setmetatable", "tonumber", "tostring", "type", "unpack",
} do
    globals[name] = _G[name]
end
for _, name in ipairs { "coroutine", "math", "string", "table" } do
    globals[name] = view(_G[name])
end
for name, library in pairs(host.libraries) do
    globals[name] = view(library)
end
getmetatable("").__metatable = view { __index = globals.string }

-- A command's error is a table, which `pcall` gives as its text.
local function pcall_results(succeeded, ...)
    if succeeded then return true, ... end
    local failure = ...
    local text = type(failure) == "table" and rawget(failure, "err")
    return false, type(text) == "string" and text or failure
end
function globals.pcall(...) return pcall_results(pcall(...)) end

-- Lua would run the handler of a stopped script with hooks off, where nothing could end it.
function globals.xpcall(work, handler)
    return xpcall(work, function(failure)
        if is_stopped() then return failure end
        return handler(failure)
    end)
end

-- With a space in front, bytecode is read as text, and so fails to compile.
function globals.loadstring(source, name)
    if type(source) == "string" and byte(source) == 27 then source = " " .. source end
    return loadstring(source, name)
end

function globals.load(reader, name)
    local pieces = {}
    for piece in reader do
        if piece == "" then break end
        pieces[#pieces + 1] = piece
    end
    return globals.loadstring(concat(pieces), name or "=(load)")
end

-- Every script shares the collector, so none may stop or tune it.
function globals.collectgarbage(option, amount)
    if option == "stop" or option == "setpause" or option == "setstepmul" then return 0 end
    return collectgarbage(option, amount)
end

local loading_globals = {}
for name, library in pairs(host.loading_libraries) do
    loading_globals[name] = view(strict(library))
end

for name in next, _G do _G[name] = nil end
local _, metatable = view(strict(globals), view {}, _G)
strict(loading_globals)

-- The true globals, and a switch to those that a library has while it is being loaded.
return {
    globals,
    function(is_loading) metatable.__index = is_loading and loading_globals or globals end,
}

// says: fbt
fbt::vfs_read:entry { trace(1); }

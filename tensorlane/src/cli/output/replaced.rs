//! The existing file at the output's name: whether it may be replaced, and who may use it.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, AtFlags, CWD, PROC_SUPER_MAGIC, XattrFlags},
    io::Errno,
    process::geteuid,
};
use tensorlane::{Code, Error, Result};

use super::{cannot_write, not_a_file};

/// The extended attributes that say who may use a file. Others describe its old contents.
const ACLS: [&str; 3] = ["system.posix_acl_access", "system.nfs4_acl", "security.selinux"];
/// The kernel's limits on an attribute, and on a chain of symbolic links.
const MAX_ATTRIBUTE: usize = 64 << 10;
const MAX_LINKS: usize = 40;

/// Who may use the file that the output's name leads to.
pub(in crate::cli) struct Replaced {
    owner: u32,
    group: u32,
    mode: u32,
    /// In the order of [`ACLS`].
    acls: Vec<Option<Vec<u8>>>,
    /// The name is a symbolic link, so that file stays with its owner.
    is_linked: bool,
}

impl Replaced {
    /// `None` if `path`, which is absolute, leads to no file.
    pub(in crate::cli) fn at(path: &Path) -> Result<Option<Self>> {
        let failed = |cause| cannot_write(path, cause);
        let Some(entry) = found(fs::symlink_metadata(path)).map_err(failed)? else {
            return Ok(None);
        };
        let (file, is_linked) = (found(fs::metadata(path)).map_err(failed)?, entry.is_symlink());
        if file.as_ref().is_some_and(|file| !file.is_file()) || is_descriptor_link(path) {
            return Err(not_a_file(path));
        }
        if is_untrusted_in_sticky_folder(path, &entry).map_err(failed)? {
            return Err(refusal(path, "another user made it, in a folder that all may write to"));
        }
        let Some(file) = file else { return Ok(None) };
        // Renaming asks only for the right to write to the folder.
        let denied = rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS);
        if !is_linked && (file.permissions().readonly() || denied == Err(Errno::ACCESS)) {
            return Err(refusal(path, "it is read-only"));
        }
        let acls = ACLS.iter().map(|name| attribute(|to| rustix::fs::getxattr(path, *name, to)));
        let acls = acls.collect::<io::Result<_>>().map_err(failed)?;
        // New contents do not inherit the right to run as the owner.
        let (owner, group, mode) = (file.uid(), file.gid(), file.mode() & 0o777);
        Ok(Some(Self { owner, group, mode, acls, is_linked }))
    }

    /// Opens `file`, which is to go to `path`, to the same users, and to no others on the way.
    pub(in crate::cli) fn copy_access_to(&self, file: &File, path: &Path) -> Result<()> {
        let lost = |what: &'static str| {
            move |cause| refusal(path, &format!("a new file cannot have its {what} ({cause})"))
        };
        // Some file systems have one owner and mode for all files, and refuse even those.
        let set_mode = |mode| match file.metadata()?.mode() & 0o777 == mode {
            true => Ok(()),
            false => file.set_permissions(Permissions::from_mode(mode)),
        };
        let now = file.metadata().map_err(|cause| cannot_write(path, cause))?;
        if (now.uid(), now.gid()) != (self.owner, self.group) {
            set_mode(now.mode() & 0o700).map_err(lost("mode"))?;
        }
        if now.gid() != self.group {
            let is_as_others = self.mode >> 3 & 0o7 == self.mode & 0o7;
            let matters = !is_as_others || self.acls[..2].iter().any(Option::is_some);
            let changed = fchown(file, None, Some(self.group));
            changed
                .or_else(|cause| if matters { Err(cause) } else { Ok(()) })
                .map_err(lost("group"))?;
        }
        for (name, wanted) in ACLS.into_iter().zip(&self.acls) {
            set_attribute(file, name, wanted.as_deref()).map_err(lost("access control list"))?;
        }
        set_mode(self.mode).map_err(lost("mode"))?;
        if now.uid() != self.owner
            && let Err(cause) = fchown(file, Some(self.owner), None)
            && !self.is_linked
        {
            return Err(lost("owner")(cause));
        }
        Ok(())
    }
}

fn refusal(path: &Path, why: &str) -> Error {
    Error::new(Code::PermissionDenied, format!("cannot replace {}: {why}", path.display()))
        .with_remedy("remove it first, or choose another name")
}

fn found(metadata: io::Result<Metadata>) -> io::Result<Option<Metadata>> {
    match metadata {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        metadata => metadata.map(Some),
    }
}

/// Whether `path` leads through `/proc`, as `/dev/stdout` does, whatever file that is open on.
fn is_descriptor_link(path: &Path) -> bool {
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).any(|name| {
        let system = name.parent().and_then(|folder| rustix::fs::statfs(folder).ok());
        system.is_some_and(|system| system.f_type == PROC_SUPER_MAGIC)
    })
}

/// The kernel's rule for `fs.protected_regular`. Whoever got to a name in `/tmp` first would
/// otherwise choose who may read the output.
fn is_untrusted_in_sticky_folder(path: &Path, entry: &Metadata) -> io::Result<bool> {
    const STICKY_AND_OPEN: u32 = 0o1002;
    let folder = fs::metadata(path.parent().unwrap_or(path))?;
    Ok(folder.mode() & STICKY_AND_OPEN == STICKY_AND_OPEN
        && ![geteuid().as_raw(), folder.uid()].contains(&entry.uid()))
}

fn attribute(
    get: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>,
) -> io::Result<Option<Vec<u8>>> {
    let mut value = vec![0; MAX_ATTRIBUTE];
    match get(&mut value) {
        Ok(len) => Ok(Some(value[..len].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(cause) => Err(cause.into()),
    }
}

/// With no value, this removes what the file has inherited from its folder.
fn set_attribute(file: &File, name: &str, value: Option<&[u8]>) -> io::Result<()> {
    if attribute(|to| rustix::fs::fgetxattr(file, name, to))?.as_deref() == value {
        return Ok(());
    }
    Ok(match value {
        Some(value) => rustix::fs::fsetxattr(file, name, value, XattrFlags::empty()),
        None => rustix::fs::fremovexattr(file, name),
    }?)
}

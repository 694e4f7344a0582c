//! The control plane's executables: pinned, checksummed, and downloaded or built on first use.

use std::{
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::cargo::{Profile, build_executable, workspace_root};

/// A conda-forge package for linux-64: its file name and SHA-256.
type Package = (&'static str, &'static str);

/// The prebuilt server packages, newest first.
const SERVER_PACKAGES: [Package; 5] = [
    ("kubernetes-server-1.34.3-h6950dcc_0.conda", "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907"),
    ("kubernetes-server-1.33.4-hc050d84_0.conda", "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9"),
    ("kubernetes-server-1.32.3-h6d84b8b_0.conda", "2eef4c59ad4505b7b42c3e5aff72bb62fffa1d1c58f8ed8c90a339ff5f58cf6d"),
    ("kubernetes-server-1.31.4-h6d84b8b_0.conda", "ff4ff75dcfa1b8642d89129c31eca5b10898364553d1e4a8815766a5e8a636f8"),
    ("kubernetes-server-1.30.3-haa56f51_0.conda", "f56586392571c56af013cdf364167ae8dc7d7ab93acc06bab90d5133f62a60f6"),
];
const ETCD_3_4: Package =
    ("etcd-3.4.16-ha8f183a_0.tar.bz2", "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4");
const KUBECTL: Package =
    ("kubernetes-client-1.34.3-h6950dcc_0.conda", "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e");
const HELM_4: Package =
    ("kubernetes-helm-4.2.0-h519d9b9_0.conda", "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b");
const HELM_3: Package =
    ("kubernetes-helm-3.19.0-h519d9b9_0.conda", "fe3c66055645592d83f85603ad03392cb1df5fa205786f6b3dd5e8548009a899");
const KINE_VERSION: &str = "v0.18.0";
const ETCD_GO_MOD: &str = include_str!("../etcd/go.mod");
const KUBERNETES_GO_MOD: &str = include_str!("../kubernetes/go.mod");

/// A minor version of Kubernetes that the testbed can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KubernetesVersion(Distribution);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Distribution {
    Prebuilt(&'static Package),
    GoModule,
}

impl KubernetesVersion {
    /// 1.34, the newest version that needs no Go toolchain.
    pub const PREBUILT: Self = Self(Distribution::Prebuilt(&SERVER_PACKAGES[0]));
    /// 1.37, built from its Go modules.
    pub const LATEST: Self = Self(Distribution::GoModule);

    /// Returns the version in `TAINTSYNC_KUBERNETES`, or `default` if that is unset.
    pub fn from_env_or(default: Self) -> Result<Self> {
        let Ok(minor) = env::var("TAINTSYNC_KUBERNETES") else { return Ok(default) };
        Self::parse(&minor).with_context(|| format!("TAINTSYNC_KUBERNETES is {minor:?}; use 1.30 to 1.34, or 1.37"))
    }

    fn parse(minor: &str) -> Option<Self> {
        let is_minor = |version: &str| version.rsplit_once('.').is_some_and(|(prefix, _)| prefix == minor);
        if is_minor(kubernetes_module_version()?.strip_prefix('v')?) {
            return Some(Self::LATEST);
        }
        let package = SERVER_PACKAGES.iter().find(|(file, _)| file.split('-').nth(2).is_some_and(is_minor))?;
        Some(Self(Distribution::Prebuilt(package)))
    }

    fn install_servers(self) -> Result<PathBuf> {
        match self.0 {
            Distribution::Prebuilt(package) => download_package(*package),
            Distribution::GoModule => build_kubernetes(),
        }
    }

    fn install_kubectl(self) -> Result<PathBuf> {
        match self.0 {
            Distribution::Prebuilt(_) => download_package(KUBECTL),
            Distribution::GoModule => build_kubernetes(),
        }
    }
}

/// An executable that the testbed provides.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is named after its executable")]
pub enum Tool {
    Etcd34,
    Etcd37,
    Kine,
    ApiServer(KubernetesVersion),
    Scheduler(KubernetesVersion),
    ControllerManager(KubernetesVersion),
    Kubectl(KubernetesVersion),
    Helm3,
    Helm4,
}

impl Tool {
    fn file_name(self) -> &'static str {
        match self {
            Self::Etcd34 | Self::Etcd37 => "etcd",
            Self::Kine => "kine",
            Self::ApiServer(_) => "kube-apiserver",
            Self::Scheduler(_) => "kube-scheduler",
            Self::ControllerManager(_) => "kube-controller-manager",
            Self::Kubectl(_) => "kubectl",
            Self::Helm3 | Self::Helm4 => "helm",
        }
    }

    /// Returns the executable in the directory `KUBEBUILDER_ASSETS` if it exists, or else installs it in the cache.
    pub fn path(self) -> Result<PathBuf> {
        let name = self.file_name();
        if let Some(path) = env::var_os("KUBEBUILDER_ASSETS").map(|directory| PathBuf::from(directory).join(name))
            && path.is_file()
        {
            return Ok(path.canonicalize()?);
        }
        let is_pinned_platform = cfg!(all(target_os = "linux", target_arch = "x86_64"));
        ensure!(
            is_pinned_platform,
            "{name} is pinned for x86-64 Linux only; put yours in the directory KUBEBUILDER_ASSETS"
        );
        let directory = match self {
            Self::Etcd34 => download_package(ETCD_3_4),
            Self::Etcd37 => build_go_module("etcd", ETCD_GO_MOD, "", "."),
            Self::Kine => build_kine(),
            Self::ApiServer(version) | Self::Scheduler(version) | Self::ControllerManager(version) => {
                version.install_servers()
            }
            Self::Kubectl(version) => version.install_kubectl(),
            Self::Helm3 => download_package(HELM_3),
            Self::Helm4 => download_package(HELM_4),
        };
        Ok(directory.with_context(|| format!("cannot install {name}"))?.join("bin").join(name))
    }

    /// Returns a command that inherits none of the user's Kubernetes or Helm settings.
    pub fn command(self) -> Result<Command> {
        let mut command = Command::new(self.path()?);
        command.env_clear().env("HOME", cache_directory()?.join("home")).env("KUBECONFIG", "/dev/null");
        Ok(command)
    }

    /// Returns the first line that a server prints for `--version`.
    pub(crate) fn read_version(self) -> Result<String> {
        let output = self.command()?.arg("--version").output()?;
        let text = String::from_utf8(output.stdout)?;
        Ok(text.lines().next().with_context(|| format!("{} --version printed nothing", self.file_name()))?.into())
    }
}

fn download_package((file, sha256): Package) -> Result<PathBuf> {
    get_or_install(file, |directory| {
        let fetch =
            build_executable("taintsync-fetch", Profile::Debug, &["--manifest-path=crates/testbed/fetch/Cargo.toml"])?;
        ensure!(Command::new(fetch).args([file, sha256]).arg(directory).status()?.success(), "cannot download {file}");
        Ok(())
    })
}

/// The version of `k8s.io/kubernetes` in go.mod, such as `v1.37.4`.
fn kubernetes_module_version() -> Option<&'static str> {
    KUBERNETES_GO_MOD.lines().find_map(|line| line.trim().strip_prefix("k8s.io/kubernetes ")?.split(' ').next())
}

fn build_kubernetes() -> Result<PathBuf> {
    let version = kubernetes_module_version().context("go.mod does not require k8s.io/kubernetes")?;
    // Without this flag, the commands report v0.0.0, which Helm and kubectl reject.
    let linker_flags = format!("-X k8s.io/component-base/version.gitVersion={version}");
    build_go_module("kubernetes", KUBERNETES_GO_MOD, &linker_flags, "tool")
}

/// Builds `packages` in the module `crates/testbed/<name>`. The cache key is a hash of `go_mod`.
fn build_go_module(name: &str, go_mod: &str, linker_flags: &str, packages: &str) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    go_mod.hash(&mut hasher);
    get_or_install(&format!("{name}-{:016x}", hasher.finish()), |directory| {
        let module = workspace_root().join("crates/testbed").join(name);
        run_go(go_install_command(directory, linker_flags, packages).current_dir(module).env("CGO_ENABLED", "0"))
    })
}

fn build_kine() -> Result<PathBuf> {
    const MODULE: &str = "github.com/k3s-io/kine";
    let linker_flags = format!("-X {MODULE}/pkg/version.Version={KINE_VERSION}");
    get_or_install(&format!("kine-{KINE_VERSION}"), |directory| {
        let package = format!("{MODULE}@{KINE_VERSION}");
        // Its SQLite driver needs cgo.
        run_go(go_install_command(directory, &linker_flags, &package).env("CGO_ENABLED", "1"))
    })
}

/// Returns a command that builds `packages` into `directory/bin`. It omits debug information to shorten the build.
fn go_install_command(directory: &Path, linker_flags: &str, packages: &str) -> Command {
    let mut go = Command::new("go");
    go.args(["install", "-trimpath", "-buildvcs=false", "-gcflags=all=-dwarf=false"]);
    go.arg(format!("-ldflags=-s -w {linker_flags}").trim_end()).arg(packages).env("GOBIN", directory.join("bin"));
    go
}

fn run_go(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run go; install Go 1.27")?;
    ensure!(status.success(), "go install failed with {status}");
    Ok(())
}

fn cache_directory() -> Result<PathBuf> {
    let root = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(root.context("there is no home directory; set XDG_CACHE_HOME")?.join("taintsync"))
}

/// Returns the cache's directory `key`. On a miss, one caller runs `install` while the others wait on a file lock.
fn get_or_install(key: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_directory()?;
    let directory = cache.join(key);
    if directory.exists() {
        return Ok(directory);
    }
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join(format!("{key}.lock")))?;
    lock.lock()?;
    if !directory.exists() {
        eprintln!("Installing {key} in {}", cache.display());
        // The rename is atomic, so a failed installation leaves no cache entry.
        let partial = tempfile::tempdir_in(&cache)?;
        install(partial.path())?;
        fs::rename(partial.keep(), &directory)?;
    }
    Ok(directory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_supported_minor_version_is_parsed() {
        assert_eq!(KubernetesVersion::parse("1.37"), Some(KubernetesVersion::LATEST));
        assert_eq!(KubernetesVersion::parse("1.34"), Some(KubernetesVersion::PREBUILT));
        assert!(KubernetesVersion::parse("1.30").is_some());
        for unsupported in ["", "1", "1.3", "1.35", "1.37.4"] {
            assert_eq!(KubernetesVersion::parse(unsupported), None, "{unsupported:?}");
        }
    }
}

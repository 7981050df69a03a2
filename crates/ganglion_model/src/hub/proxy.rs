//! Which proxy a request goes through. The rules are those of curl and of Python's `requests`.
//!
//! `ureq` has its own, but they put `all_proxy` first, and take a proxy for one scheme for both.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::{Proxy, http::Uri};

use super::HubSettings;

/// The address of the proxy for `url`, and the variable that it comes from.
fn choose<'a>(settings: &'a HubSettings, url: &Uri) -> Option<(&'static str, &'a str)> {
    let (own, default_port) = match url.scheme_str()? {
        "https" => (("https_proxy", &settings.https_proxy), 443),
        _ => (("http_proxy", &settings.http_proxy), 80),
    };
    let (host, port) = (url.host()?, url.port_u16().unwrap_or(default_port));
    let mut exceptions = settings.no_proxy.iter().flat_map(|list| list.split([',', ' ']));
    if exceptions.any(|entry| is_excepted(entry, host, port)) {
        return None;
    }
    let mut variables = [own, ("all_proxy", &settings.all_proxy)].into_iter();
    variables.find_map(|(variable, address)| Some((variable, address.as_deref()?)))
}

/// The variable that gives `url` its proxy, and that proxy if its address can be understood.
pub(super) fn proxy_for(
    settings: &HubSettings,
    url: &str,
) -> Option<(&'static str, Option<Proxy>)> {
    let (variable, address) = choose(settings, &url.parse().ok()?)?;
    Some((variable, Proxy::new(address).ok()))
}

/// Whether an `entry` of `no_proxy` covers this host: `*`, a network, an address, or a domain with
/// all that is under it. The last two may have a port.
fn is_excepted(entry: &str, host: &str, port: u16) -> bool {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let name = entry.strip_suffix(&format!(":{port}")).filter(|_| address(entry).is_none());
    let name = name.unwrap_or(entry);
    let dotted = |name: &str| format!(".{}", name.trim_matches(['*', '.']).to_ascii_lowercase());
    match (address(host), name.parse::<IpNet>()) {
        _ if entry == "*" => true,
        (Some(host), Ok(network)) => network.contains(&host),
        (Some(host), Err(_)) => address(name) == Some(host),
        (None, _) => dotted(host).ends_with(&dotted(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The proxy that is used for `url`, in an environment of `NAME=VALUE` with semicolons between.
    fn used(environment: &str, url: &str) -> Option<String> {
        let variables = || environment.split(';').filter_map(|it| it.split_once('='));
        let var = |name: &str| variables().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let settings = HubSettings::new("").with_proxies(var);
        choose(&settings, &url.parse().unwrap()).map(|(_, address)| address.to_owned())
    }

    #[test]
    fn a_scheme_s_own_proxy_comes_first_and_lower_case_before_upper() {
        for (environment, https, http) in [
            ("https_proxy=a;all_proxy=socks5://b", Some("a"), Some("socks5://b")),
            ("ALL_PROXY=b;HTTPS_PROXY=a;http_proxy=c", Some("a"), Some("c")),
            ("HTTPS_PROXY=b;https_proxy=a", Some("a"), None),
            ("https_proxy=;ALL_PROXY=b", Some("b"), Some("b")),
            ("http_proxy=c", None, Some("c")),
        ] {
            assert_eq!(used(environment, "https://hub.test/a").as_deref(), https, "{environment}");
            assert_eq!(used(environment, "http://hub.test/a").as_deref(), http, "{environment}");
        }
    }

    #[test]
    fn no_proxy_covers_domains_ports_addresses_and_networks() {
        for (list, host, is_direct) in [
            ("*", "192.0.2.7", true),
            ("a.test, Hub.test", "cdn.hub.test", true),
            (".hub.test", "hub.test", true),
            ("*.hub.test", "cdn.hub.test", true),
            ("hub.test", "github.test", false),
            ("a.test,,", "hub.test", false),
            ("hub.test:443", "hub.test", true),
            ("hub.test:8443", "hub.test", false),
            ("192.0.2.0/24", "192.0.2.7", true),
            ("192.0.2.7:81", "192.0.2.7:81", true),
            ("2.7", "192.0.2.7", false),
            ("2001:db8::443", "[2001:db8::443]", true),
        ] {
            let proxy = used(&format!("all_proxy=a;NO_PROXY={list}"), &format!("https://{host}/"));
            assert_eq!(proxy.is_none(), is_direct, "{host} with {list}");
        }
    }
}
